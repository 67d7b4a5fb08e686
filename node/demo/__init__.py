"""`node demo`: the real node, between a simulated camera and a simulated PACS."""
