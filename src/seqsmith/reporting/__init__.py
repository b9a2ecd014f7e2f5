"""What a run shows of itself: metrics.jsonl, TensorBoard, and one self-contained HTML page."""
