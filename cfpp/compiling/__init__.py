"""Running a torch function again without Python or Pyro. Nothing here knows about models.

`tracing` records it, `lowering` fuses it into `loops`, `kernels` writes those as C, `libraries`
builds them, and `compiled` runs them. Inductor does the same job, but takes ten seconds to start,
which is longer than most fits.

A machine with no C compiler uses the clang in `ziglang`. The wheel of llvmlite is smaller (60 MB
against 100), but it takes no C: the loops, `c/` and the runtime would all need a second form.
"""
