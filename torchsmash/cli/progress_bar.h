#pragma once

#include "torchsmash/base/progress.h"

namespace torchsmash::cli {

/// Draws on stderr: a bar on a terminal, and otherwise a plain line every few seconds.
ProgressCallback make_progress_bar();

/// Ends a bar that was left unfinished, so that a message can start on a line of its own.
void interrupt_progress_bar();

}  // namespace torchsmash::cli
