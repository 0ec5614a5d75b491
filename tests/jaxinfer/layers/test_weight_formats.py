import gguf

from jaxinfer.layers.formats import FORMATS, QUANTS
from pallas_kernels.formats.encodings import ENCODINGS
from pallas_kernels.quantize import QUANT_FORMATS


def test_the_table_agrees_with_the_kernels_and_with_ggml():
    assert FORMATS.keys() == ENCODINGS.keys() and QUANTS == QUANT_FORMATS
    for name, format in FORMATS.items():
        parts = tuple((p.columns, p.size, p.dtype, p.rows) for p in ENCODINGS[name].parts)
        assert (format.arrays, format.row_scale) == (parts, ENCODINGS[name].gain)
        if format.ggml:
            kind = gguf.GGMLQuantizationType[format.ggml]
            assert format.arrays[0][:2] == gguf.GGML_QUANT_SIZES[kind]
