/* `noise.keyed`, with the key in two halves. */
static inline uint64_t mixed(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

static inline double keyed(double high, double low, double draw, double counter) {
  uint64_t step = 0x9E3779B97F4A7C15, key = (uint64_t)(int64_t)high << 32 | (int64_t)low;
  uint64_t bits = mixed(mixed((int64_t)draw * step + key) + (int64_t)counter * step);
  return ((int64_t)(bits >> 12) + .5) * 0x1p-52;
}

/* `noise.counts`, where P(0) is `mass` and P(k + 1) / P(k) is (first + k * change) / (k + 1).
   These give NaN wherever they might differ from it. */
static inline double count_share(double k, double above, double mass, double first, double change) {
  if (!(k >= 0 && k < 400 && k == floor(k) && mass > 1e-250)) return NAN;
  double below = mass;
  for (double j = 0; j < k; j++) below += mass *= (first + j * change) / (j + 1);
  double p = below - above * mass, margin = smaller(above, 1 - above) * mass;
  return margin > 1e-12 * below && p > 1e-6 * below && p < 1 - 1e-6 ? p : NAN;
}

static inline double count_at(double p, double mass, double first, double change) {
  if (!(mass > 1e-250 && p < 1 - 1e-9)) return NAN;
  double k = 0, gap = p - mass;
  for (; gap > 1e-11 && k < 400; k++) gap -= mass *= (first + k * change) / (k + 1);
  return gap < -1e-11 ? k : NAN;
}
