"""The steps of an `ElasticBuffer`: their inputs, how they are played, and their two judges."""
