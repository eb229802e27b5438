"""Finding a model's experts and routers by their structure, and describing their weights."""
