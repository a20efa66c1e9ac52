// All that a program needs to load and run a compressed model. Link `torchsmash::runtime`.
#pragma once

#include "torchsmash/base/attachments.h"
#include "torchsmash/base/error.h"
#include "torchsmash/base/telemetry.h"
#include "torchsmash/pt2/program.h"
#include "torchsmash/runtime/batcher.h"
#include "torchsmash/runtime/serialization.h"
#include "torchsmash/runtime/step_cache.h"
#include "torchsmash/torchscript/torchscript.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"
#include "torchsmash/weights/format/compressed_weight.h"
