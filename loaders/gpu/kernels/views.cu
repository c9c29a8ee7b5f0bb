// The buffers of the engine's operators, and the norms and activation functions that they share.
// loaders/operators/ says what each operator means.

// The numbers of one token, or of one of its heads. A single number is broadcast.
struct Vector {
  void* data;
  i64 start;
  int size;
  Dtype dtype;

  DEVICE float operator[](int index) const { return load_number(data, dtype, size == 1 ? start : start + index); }
  DEVICE void set(int index, float value) const { store_number(data, dtype, start + index, value); }
};

// Mirrors VIEW in operator_structs.py. Strides are in numbers. An absent buffer has null `data`.
struct View {
  void* data;
  i64 token_stride, head_stride;
  int heads, size;
  Dtype dtype;

  DEVICE Vector at(int token, int head = 0) const {
    return {data, token * token_stride + head * head_stride, size, dtype};
  }
};

// Mirrors NORM. It is an RMSNorm, a LayerNorm if it has a bias, and nothing without weights.
struct Norm {
  const float *weights, *bias;
  float epsilon;
};

// A vector after a norm. The whole thread block builds it together.
struct Normalized {
  const Vector x;
  const Norm norm;
  float mean = 0, factor = 1;

  DEVICE Normalized(const Vector& x, const Norm& norm) : x(x), norm(norm) {
    if (!norm.weights) return;
    if (norm.bias) {
      for (int i = threadIdx.x; i < x.size; i += blockDim.x) mean += x[i];
      mean = __fdividef(sum_in_block(mean), x.size);
    }
    float squares = 0;
    for (int i = threadIdx.x; i < x.size; i += blockDim.x) {
      const float centred = x[i] - mean;
      squares = fmaf(centred, centred, squares);
    }
    factor = rsqrtf(__fdividef(sum_in_block(squares), x.size) + norm.epsilon);
  }

  DEVICE float operator[](int index) const {
    if (!norm.weights) return x[index];
    const float value = (x[index] - mean) * factor * norm.weights[index];
    return norm.bias ? value + norm.bias[index] : value;
  }
};

enum class Activation : int { NONE, SILU, GELU_TANH, SIGMOID, TANH, SIGMOID_OF_ROOT };

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

DEVICE float activate(Activation activation, float x) {
  if (activation == Activation::SILU) return x * sigmoid(x);
  // (1 + tanh(u)) / 2 is the logistic function of 2u.
  if (activation == Activation::GELU_TANH) return x * sigmoid(1.59576912f * fmaf(0.044715f * x * x, x, x));
  if (activation == Activation::SIGMOID) return sigmoid(x);
  if (activation == Activation::SIGMOID_OF_ROOT) {
    const float size = fmaxf(fabsf(x), 1e-6f);
    const float root = size * rsqrtf(size);
    return sigmoid(x > 0 ? root : x < 0 ? -root : x);
  }
  return activation == Activation::TANH ? tanhf(x) : x;
}
