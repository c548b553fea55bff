train: trl-lib/ultrafeedback_binarized:train
eval: trl-lib/ultrafeedback_binarized:test
