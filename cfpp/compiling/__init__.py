"""Running a torch function again without Python or Pyro. Nothing here knows about models.

`tracing` records it, `lowering` fuses it into loops, and `native` compiles those as C. Inductor
does the same job, but takes ten seconds to start, which is longer than most fits.
"""
