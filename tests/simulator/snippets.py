"""Little kernels for the simulator's own tests."""


def kernel(body: str, parameters: str = "const float* x, float* y", prelude: str = "") -> str:
    """The source of `test_kernel`. Its body starts on line 1, and knows its thread as `t`."""
    return f"""
    #include "config.cuh"
    {prelude}
    template <class T, int N>
    struct alignas(N * sizeof(T)) Vector {{
      T cells[N];
    }};
    extern "C" __global__ void __launch_bounds__(THREADS) test_kernel({parameters}) {{
      const int t = threadIdx.x;
      #line 1
      {body}
    }}
    """
