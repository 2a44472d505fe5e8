"""How jaxsl uses JAX and the machine: precision, devices, memory, compiling, and pytrees."""
