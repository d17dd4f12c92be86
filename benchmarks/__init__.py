"""Not a namespace package, which the `benchmarks` folder that pyarrow 17 installs would hide."""
