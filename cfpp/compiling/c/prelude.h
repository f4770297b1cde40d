/* What every generated loop may use. The other headers follow this one, in one file. */
#include <stdint.h>
#if defined(__GLIBC__) && defined(__x86_64__) && !defined(__clang__)
#if __GLIBC_PREREQ(2, 35)
#define HAS_VECTOR_MATH 1
#define __FAST_MATH__ 1 /* so that glibc offers its vector functions; the arithmetic stays exact */
#endif
#endif
#include <math.h>

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED
#endif
/* A loop is vectorised only if the functions in it are inlined and have no branch. */
#define INLINE static inline __attribute__((always_inline))
#define PI 3.14159265358979323846
#define LOG_2 0.69314718055994530942
#define LOG_ROOT_2_PI 0.91893853320467274178

INLINE double larger(double a, double b) { return (a > b) | (a != a) ? a : b; }
INLINE double smaller(double a, double b) { return (a < b) | (a != a) ? a : b; }
INLINE double sign(double x) { return (x > 0 ? 1. : 0.) - (x < 0 ? 1. : 0.); }
INLINE double finite_or_0(double x) { return fabs(x) < INFINITY ? x : 0.; }
