"""The parameters of templates/neon/elementwise.c.j2: each tile is the code of its epilogue."""

from nbuild.backends.neon.codegen.body import KernelBody
from nbuild.backends.neon.codegen.epilogue import EpilogueGenerator
from nbuild.backends.neon.kernels.tiles import TileShape


def make_elementwise_body(epilogue: EpilogueGenerator) -> KernelBody:
    def make_tile(shape: TileShape) -> str:
        return epilogue.generate(shape.pixel_count, shape.channel_count, is_masked=shape.is_masked)

    return KernelBody("neon/elementwise.c.j2", None, make_tile)
