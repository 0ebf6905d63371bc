name: masked_token
