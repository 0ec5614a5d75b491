"""What lies below the kernel bodies. No other part of the kernels may use JAX's internals.

| File           | Job                                                               |
|----------------|-------------------------------------------------------------------|
| `ampere.py`    | Writes the PTX that stands in for Hopper's instructions. No JAX.  |
| `hooks.py`     | Makes Mosaic use that PTX, and compile for a card that is absent. |
| `inline.py`    | Puts assembly, shuffles and narrow stores into a kernel.          |
| `layouts.py`   | Speeds up Mosaic's inference of layouts.                          |
| `reuse.py`     | Lets programs share their kernels' lowering and machine code.     |
| `streaming.py` | Gives copies a cache policy.                                      |
"""
