"""Reading a pretrained model or adapter: its spec, its files in a folder or on the hub, and its weights by slice."""
