"""The probe's reference pass must not go through another package's kernels."""

from transformers.integrations import use_kernel_func_from_hub_with_fallback

from asyncdflash.target.patches.linear_attention import _torch_function


def test_the_torch_function_is_found_under_transformers_dispatcher():
    def reference(x):
        return x

    # `math.sqrt` stands in for the kernel of an installed package, such as flash-linear-attention.
    dispatcher = use_kernel_func_from_hub_with_fallback("sqrt", "math")(reference)
    assert dispatcher(9) == 3
    assert _torch_function(dispatcher) is reference
