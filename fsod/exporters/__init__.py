"""Writers for the ONNX, OpenVINO and Ultralytics formats."""
