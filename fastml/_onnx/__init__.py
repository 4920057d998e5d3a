"""Export to ONNX. This needs the `onnx` extra."""

from fastml._onnx.exporting import to_onnx

__all__ = ["to_onnx"]
