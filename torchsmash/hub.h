// Hugging Face language models and their tokenizers. Link `torchsmash::hub`.
#pragma once

#include "torchsmash/hub/generate.h"
#include "torchsmash/hub/language_model.h"
#include "torchsmash/hub/tokenizer.h"
#include "torchsmash/torchsmash.h"
