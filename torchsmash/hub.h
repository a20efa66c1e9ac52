// Language and speech models, tokenizers, processors and data, by name. Link `torchsmash::hub`.
#pragma once

#include "torchsmash/hub/data/data.h"
#include "torchsmash/hub/export/export.h"
#include "torchsmash/hub/models/chat.h"
#include "torchsmash/hub/models/generate.h"
#include "torchsmash/hub/models/language_model.h"
#include "torchsmash/hub/speech/speech_model.h"
#include "torchsmash/hub/tokenizer/tokenizer.h"
#include "torchsmash/torchsmash.h"
