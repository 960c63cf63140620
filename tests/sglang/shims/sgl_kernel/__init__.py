"""Stands in for SGLang's GPU kernels. Any name can be imported, and raises if it is called."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing_kernel(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} needs a GPU")

    return missing_kernel
