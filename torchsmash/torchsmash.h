// Compressing and evaluating models. Link `torchsmash::torchsmash`.
#pragma once

#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/calibration/statistics.h"
#include "torchsmash/data/data_module.h"
#include "torchsmash/evaluation/agent.h"
#include "torchsmash/model/autoregressive.h"
#include "torchsmash/model/model.h"
#include "torchsmash/model/transcriber.h"
#include "torchsmash/report/evaluation_report.h"
#include "torchsmash/runtime.h"
#include "torchsmash/smash/checkpoint.h"
#include "torchsmash/smash/inspect.h"
#include "torchsmash/smash/smash.h"
#include "torchsmash/smash/sparse_quantize.h"
#include "torchsmash/sparsity/data_norm_sparsifier.h"
#include "torchsmash/sparsity/data_scheduler.h"
