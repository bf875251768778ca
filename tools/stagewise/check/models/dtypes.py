"""The values of `--kv-cache-dtype`."""

# The bytes of a number. Other dtypes have pages of their own.
ITEM_BYTES = {
    **dict.fromkeys(["auto", "bfloat16", "float16"], 2),
    **dict.fromkeys(["fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla"], 1),
    "float32": 4,
}
_OTHER_DTYPES = """
    fp8_inc nvfp4_ds_mla turboquant_k8v4 turboquant_4bit_nc turboquant_k3v4_nc
    turboquant_3bit_nc octave_k3v4 octave_k3v3 octave_k3v3_compact ultraquant_4bit
    int4_per_token_head int8_per_token_head fp8_per_token_head nvfp4 nvfp4_4over6
    mxfp4_mla nvfp4_swa_fp8 nvfp4_4over6_swa_fp8
"""
DTYPES = [*ITEM_BYTES, *_OTHER_DTYPES.split()]
