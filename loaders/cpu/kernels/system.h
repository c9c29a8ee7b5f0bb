// All that the kernels ask of the operating system: exports, memory, time, threads and page faults.
//
// On Windows they are built without headers and without start-up code, so no global may need a
// constructor to run. Each function that they call there must be listed in windows_imports.py.

#if defined(_WIN32)

#define EXPORT extern "C" __attribute__((dllexport))

using size_t = __SIZE_TYPE__;

// The start of EXCEPTION_RECORD.
struct ExceptionRecord {
  unsigned code, flags;
  ExceptionRecord* nested;
  void* instruction;
  unsigned parameter_count;
  char* parameters[2];
};

extern "C" {
void* _aligned_malloc(size_t bytes, size_t alignment);
void _aligned_free(void* memory);
int QueryPerformanceCounter(long long* ticks);
int QueryPerformanceFrequency(long long* ticks_per_second);
void AcquireSRWLockExclusive(void** lock);
void ReleaseSRWLockExclusive(void** lock);
int SleepConditionVariableSRW(void** condition, void** lock, unsigned milliseconds, unsigned flags);
void WakeAllConditionVariable(void** condition);
void* CreateThread(void* attributes, size_t stack_bytes, void* (*start)(void*), void* argument, unsigned flags,
                   unsigned* id);
int SetThreadInformation(void* thread, int kind, const void* information, unsigned bytes);
int CloseHandle(void* handle);
void* AddVectoredExceptionHandler(unsigned is_first, int (*handler)(ExceptionRecord**));
int UnmapViewOfFile(void* start);
void* VirtualAlloc(void* start, size_t bytes, unsigned kind, unsigned protection);
}

inline void* allocate_aligned(size_t bytes) { return _aligned_malloc(bytes, 64); }
inline void free_aligned(void* memory) { _aligned_free(memory); }

inline long long nanoseconds_now() {
  long long ticks, per_second;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&per_second);
  return ticks / per_second * 1'000'000'000 + ticks % per_second * 1'000'000'000 / per_second;
}

// A mutex with a condition variable.
class Monitor {
  void* mutex = nullptr;
  void* changed = nullptr;

 public:
  void lock() { AcquireSRWLockExclusive(&mutex); }
  void unlock() { ReleaseSRWLockExclusive(&mutex); }
  void wait() { SleepConditionVariableSRW(&changed, &mutex, ~0u, 0); }
  void wake_all() { WakeAllConditionVariable(&changed); }
};

inline bool start_thread(void* (*start)(void*), void* argument, size_t stack_bytes) {
  constexpr unsigned STACK_SIZE_IS_A_RESERVATION = 0x10000;
  void* thread = CreateThread(nullptr, stack_bytes, start, argument, STACK_SIZE_IS_A_RESERVATION, nullptr);
  if (!thread) return false;
  // Windows otherwise moves the threads of a window in the background to the efficiency cores.
  constexpr int THREAD_POWER_THROTTLING = 3;
  const struct {
    unsigned version = 1, controls_speed = 1, throttles_speed = 0;
  } throttling;
  SetThreadInformation(thread, THREAD_POWER_THROTTLING, &throttling, sizeof throttling);
  CloseHandle(thread);
  return true;
}

// Turns all of a file's mapping into zeros. Other threads may fault on it meanwhile.
inline bool replace_with_zeros(char* start, size_t bytes) {
  constexpr unsigned RESERVE_AND_COMMIT = 0x3000, READ_AND_WRITE = 4;
  return UnmapViewOfFile(start) && VirtualAlloc(start, bytes, RESERVE_AND_COMMIT, READ_AND_WRITE);
}

// When a page cannot be read, REPAIR gets its address. If it gives true, the instruction runs again.
template <bool (&REPAIR)(const char* address, bool is_unmapped)>
class FaultHandler {
  static inline void* installed = nullptr;

  static int on_exception(ExceptionRecord** pointers) {
    constexpr unsigned ACCESS_VIOLATION = 0xC0000005, IN_PAGE_ERROR = 0xC0000006;
    constexpr int CONTINUE_EXECUTION = -1, CONTINUE_SEARCH = 0;
    const ExceptionRecord& record = **pointers;
    if (record.code != ACCESS_VIOLATION && record.code != IN_PAGE_ERROR) return CONTINUE_SEARCH;
    return REPAIR(record.parameters[1], record.code == ACCESS_VIOLATION) ? CONTINUE_EXECUTION : CONTINUE_SEARCH;
  }

 public:
  static void install() {
    if (!installed) installed = AddVectoredExceptionHandler(true, on_exception);
  }
};

#else

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

inline void* allocate_aligned(size_t bytes) {
  void* memory;
  return posix_memalign(&memory, 64, bytes) == 0 ? memory : nullptr;
}

inline void free_aligned(void* memory) { free(memory); }

inline long long nanoseconds_now() {
  timespec time;
#if defined(__APPLE__)
  // Its other clock counts only microseconds.
  clock_gettime(CLOCK_UPTIME_RAW, &time);
#else
  clock_gettime(CLOCK_MONOTONIC, &time);
#endif
  return time.tv_sec * 1'000'000'000ll + time.tv_nsec;
}

class Monitor {
  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

 public:
  void lock() { pthread_mutex_lock(&mutex); }
  void unlock() { pthread_mutex_unlock(&mutex); }
  void wait() { pthread_cond_wait(&changed, &mutex); }
  void wake_all() { pthread_cond_broadcast(&changed); }
};

inline bool start_thread(void* (*start)(void*), void* argument, size_t stack_bytes) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, stack_bytes);
#if defined(__APPLE__)
  // macOS binds no thread to a core, but prefers the performance cores for this class.
  pthread_attr_set_qos_class_np(&attributes, QOS_CLASS_USER_INITIATED, 0);
#endif
  pthread_t thread;
  const bool has_started = pthread_create(&thread, &attributes, start, argument) == 0;
  pthread_attr_destroy(&attributes);
  return has_started;
}

inline bool replace_with_zeros(char* start, size_t bytes) {
  const int flags = MAP_PRIVATE | MAP_ANON | MAP_FIXED | MAP_NORESERVE;
  return mmap(start, bytes, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED;
}

template <bool (&REPAIR)(const char* address, bool is_unmapped)>
class FaultHandler {
  static inline struct sigaction earlier;

  static void on_sigbus(int, siginfo_t* info, void*) {
    const bool is_fault = info->si_code > 0 && info->si_code != SI_USER;
    if (is_fault && REPAIR(static_cast<char*>(info->si_addr), false)) return;
    // The earlier handler gets the signal when the instruction faults again. It may hand the signal
    // back, as Python's faulthandler does, and then the default action follows.
    const struct sigaction next = earlier;
    earlier = {};
    sigaction(SIGBUS, &next, nullptr);
    if (!is_fault) raise(SIGBUS);
  }

 public:
  // It also takes SIGBUS back from any later handler.
  static void install() {
    struct sigaction current;
    sigaction(SIGBUS, nullptr, &current);
    if (current.sa_sigaction == on_sigbus) return;
    struct sigaction own = {};
    own.sa_sigaction = on_sigbus;
    own.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGBUS, &own, &earlier);
  }
};

#endif

// Some CPUs to run on. Only on Linux does a thread inherit a narrower set from the one that starts it.
class CpuSet {
#if defined(__linux__)
  cpu_set_t cpus = {};

 public:
  void add(int cpu) { CPU_SET(cpu, &cpus); }
  void bind_this_thread() const {
    if (CPU_COUNT(&cpus)) sched_setaffinity(0, sizeof cpus, &cpus);
  }
#else
 public:
  void add(int) {}
  void bind_this_thread() const {}
#endif
};

// Tells the core that this thread is spinning.
inline void spin_hint() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}
