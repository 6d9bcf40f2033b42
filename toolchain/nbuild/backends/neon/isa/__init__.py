"""The instruction set: vector types, intrinsics and multiply-accumulate instructions."""
