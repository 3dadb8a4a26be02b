"""Pure array functions. Each runs under `jax.jit` on any mesh; keyword arguments are static."""
