"""Workers that stay up and talk to each other over Arrow Flight. Nothing here knows Spark."""
