train_dataloader = dict(
    sampler=dict(type="DefaultSampler", shuffle=True),
    collate_fn=dict(type="default_collate"),
    worker_init_fn=dict(type="keep_worker_seed"),
    drop_last=True,
)
val_dataloader = dict(
    sampler=dict(type="DefaultSampler", shuffle=False), collate_fn=dict(type="default_collate")
)
test_dataloader = dict(
    sampler=dict(type="DefaultSampler", shuffle=False), collate_fn=dict(type="default_collate")
)
