"""Reading the labelling tools' formats into one `Dataset`, and writing YOLO labels."""
