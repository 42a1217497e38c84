_base_ = "upernet_deit-s_8xb2-160k_ade20k-512x512.py"

# ARM starts closed, on stock ImageNet weights: none trained with ARM exist.
model = dict(backbone=dict(type="DeiTARM"))
