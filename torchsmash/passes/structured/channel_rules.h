// What each op does to channels.
#pragma once

#include "torchsmash/analysis/op_watcher.h"
#include "torchsmash/passes/structured/channel_graph.h"

namespace torchsmash {

/// False for an op that is better followed through the ops that it calls.
bool is_followed_whole(std::string_view op);

void follow(const OpCall& op, ChannelGraph& graph);

}  // namespace torchsmash
