"""Finding out whether a model can keep packed examples apart, and making it do so."""
