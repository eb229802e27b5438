"""The blocks of a hybrid model that mix tokens without softmax attention: linear attention, Mamba and convolutions."""
