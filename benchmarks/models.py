"""The parameter shapes of the models that the benchmarks use."""

from itertools import pairwise


def get_mlp_shapes(*widths):
    shapes = []
    for in_features, out_features in pairwise(widths):
        shapes += [(out_features, in_features), (out_features,)]
    return shapes


def get_transformer_shapes(layer_count, width, vocabulary_size, context_length):
    layer_norm = [(width,)] * 2
    attention = get_mlp_shapes(width, 3 * width) + get_mlp_shapes(width, width)
    block = layer_norm + attention + layer_norm + get_mlp_shapes(width, 4 * width, width)
    embeddings = [(vocabulary_size, width), (context_length, width)]
    return embeddings + block * layer_count + layer_norm


def get_minilm_shapes():
    """Return the shapes of all-MiniLM-L6-v2."""
    layer_norm = [(384,)] * 2
    block = get_mlp_shapes(384, 384) * 4 + layer_norm + get_mlp_shapes(384, 1536, 384) + layer_norm
    embeddings = [(30522, 384), (512, 384), (2, 384)]
    return embeddings + layer_norm + block * 6 + get_mlp_shapes(384, 384)


def get_convolution_shapes(in_channels, out_channels, kernel_size):
    """Return the shapes of a convolution and of the batch normalization that follows it."""
    return [(out_channels, in_channels, kernel_size, kernel_size), (out_channels,), (out_channels,)]


def get_resnet50_shapes():
    shapes = get_convolution_shapes(3, 64, 7)
    in_channels = 64
    for width, block_count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block_index in range(block_count):
            shapes += get_convolution_shapes(in_channels, width, 1)
            shapes += get_convolution_shapes(width, width, 3)
            shapes += get_convolution_shapes(width, 4 * width, 1)
            if block_index == 0:  # the shortcut's projection
                shapes += get_convolution_shapes(in_channels, 4 * width, 1)
            in_channels = 4 * width
    return shapes + get_mlp_shapes(2048, 1000)


DEFAULT_MODELS = {
    "tiny": get_mlp_shapes(64, 100, 50, 10),
    "mlp": get_mlp_shapes(784, 500, 300, 10),
    "lora": [(8, 768), (768, 8)] * 96,
    "gpt": get_transformer_shapes(6, 384, 50257, 1024),
}
MODELS = DEFAULT_MODELS | {
    "one": [(10,)],
    "many": [(16 + index % 113,) for index in range(5000)],
    "resnet50": get_resnet50_shapes(),
    "minilm": get_minilm_shapes(),
    "gpt2": get_transformer_shapes(12, 768, 50257, 1024),
    "300M": get_transformer_shapes(20, 1024, 50257, 1024),
}
