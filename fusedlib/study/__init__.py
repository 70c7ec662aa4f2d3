"""Takes the measurements: correctness, kernel timing, model steps, accuracy and serving."""
