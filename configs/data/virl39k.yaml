# The PAPO paper's data. Its authors read the train split of both sets.
train: PAPOGalaxy/PAPO_ViRL39K_train:train
eval: PAPOGalaxy/PAPO_MMK12_test:train
