// A causal convolution of each channel. A thread takes one channel of one token. Only the thread of a
// run's first token touches the state, so it also computes the other outputs that depend on it.

// Mirrors CONV in operator_structs.py.
struct Conv {
  Batch batch;
  i64 offset;
  View x, out, dynamic;
  const float* weights;  // [tap][channel]
  int taps;
  Activation activation;
  float scale;
};

// The grid's x is the token, and y a part of the channels.
extern "C" __global__ void conv(const Conv task) {
  const int token = blockIdx.x;
  const int channel = blockIdx.y * blockDim.x + threadIdx.x;
  const int channels = task.x.size;
  const int history = task.taps - 1;
  if (channel >= channels) return;
  const int head = task.dynamic.data ? channel * task.dynamic.heads / channels : 0;
  const auto follows = [&](int distance) { return token >= distance && task.batch.share_sequence(token - distance, token); };
  const bool starts_run = !follows(1);
  float* state = task.batch.tokens[token].states + task.offset + channel;
  // The input that is `step` tokens after this one.
  const auto input = [&](int step) {
    return starts_run && step < 0 ? state[(history + step) * channels] : task.x.at(token + step)[channel];
  };
  const auto convolve = [&](int step) {
    float sum = 0;
    for (int tap = 0; tap < task.taps; tap++) {
      float weight = task.weights[tap * channels + channel];
      if (task.dynamic.data) weight += task.dynamic.at(token + step, head)[history - tap];
      sum = fmaf(input(step + tap - history), weight, sum);
    }
    task.out.at(token + step).set(channel, activate(task.activation, sum * task.scale));
  };
  if (!starts_run) {
    if (follows(history)) convolve(0);
    return;
  }
  const int count = task.batch.end_of_run(token) - token;
  for (int step = 0; step < min(count, max(history, 1)); step++) convolve(step);
  for (int tap = 0; tap < history; tap++) state[tap * channels] = input(count - history + tap);
}
