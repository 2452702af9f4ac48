# For `melrl validate`: checks our scoring against a published figure. SmolLM2's makers report 48.2 on GSM8K with five
# examples as chat turns, greedy answers of up to 256 tokens, and the number after ####.
model:
  name: HuggingFaceTB/SmolLM2-1.7B-Instruct
  compute:
    kv_cache_gb: 9  # about 25 rows at once. With the model in fp32, the run needs 17 GB
data:
  train: gsm8k
  validation:
    - {path: gsm8k, limit: 150}  # the first 150 by a hash of each question; without a limit, all 1,319
  max_new_tokens: 256
  reward:
    class_path: MathReward
    init_args:
      answer_format: answer_line
  prompt:
    instruction: ""
    # The makers draw their examples from the training set. These are our own, in its style.
    template: |
      <|im_start|>system
      You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>
      <|im_start|>user
      Question: A ferry carries 36 cars on its morning trip and a third as many on its evening trip. How many cars does it carry that day?
      Answer:<|im_end|>
      <|im_start|>assistant
      On the evening trip it carries 36/3 = <<36/3=12>>12 cars.
      That day it carries 36+12 = <<36+12=48>>48 cars.
      #### 48<|im_end|>
      <|im_start|>user
      Question: Noor buys 4 notebooks at $3 each and a pen for $5. She pays with a $20 bill. How much change does she get?
      Answer:<|im_end|>
      <|im_start|>assistant
      The notebooks cost 4*3 = $<<4*3=12>>12.
      With the pen she spends 12+5 = $<<12+5=17>>17.
      Her change is 20-17 = $<<20-17=3>>3.
      #### 3<|im_end|>
      <|im_start|>user
      Question: A choir has 80 singers, and 25% of them are tenors. Then 6 tenors leave. How many tenors remain?
      Answer:<|im_end|>
      <|im_start|>assistant
      The choir had 80*0.25 = <<80*0.25=20>>20 tenors.
      After 6 leave, 20-6 = <<20-6=14>>14 tenors remain.
      #### 14<|im_end|>
      <|im_start|>user
      Question: Ivo cycles 45 minutes on each of 4 days a week. For how many hours does he cycle in 6 weeks?
      Answer:<|im_end|>
      <|im_start|>assistant
      In a week he cycles 45*4 = <<45*4=180>>180 minutes.
      That is 180/60 = <<180/60=3>>3 hours.
      In 6 weeks he cycles 3*6 = <<3*6=18>>18 hours.
      #### 18<|im_end|>
      <|im_start|>user
      Question: A red jar holds 15 buttons. A blue jar holds twice as many, and a green jar holds 7 fewer than the blue one. How many buttons do the three jars hold?
      Answer:<|im_end|>
      <|im_start|>assistant
      The blue jar holds 15*2 = <<15*2=30>>30 buttons.
      The green jar holds 30-7 = <<30-7=23>>23 buttons.
      Together they hold 15+30+23 = <<15+30+23=68>>68 buttons.
      #### 68<|im_end|>
      <|im_start|>user
      Question: {prompt}
      Answer:<|im_end|>
      <|im_start|>assistant
  evaluation:
    samples: 0
