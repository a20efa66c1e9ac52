#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/evaluation/agent.h"
#include "torchsmash/evaluation/metric_table.h"

namespace torchsmash {

namespace {

const std::string& name_of(const std::shared_ptr<Metric>& metric) { return metric->info().name; }

}  // namespace

Task::Task(const std::vector<std::string>& metrics, DataModule data) : data_(std::move(data)) {
  if (metrics.empty()) fail("the task names no metric");
  for (const std::string& request : metrics) add_text(request);
}

Task::Task(std::initializer_list<Request> metrics, DataModule data) : data_(std::move(data)) {
  if (metrics.size() == 0) fail("the task names no metric");
  for (const Request& request : metrics) add(request);
}

Task::Task(const Request& request, DataModule data) : data_(std::move(data)) { add(request); }

Task& Task::add(const Request& request) {
  request.metric_ == nullptr ? add_text(request.text_) : add_metric(request.metric_);
  return *this;
}

Task& Task::set_processes(Processes processes) {
  processes_ = std::move(processes);
  return *this;
}

void Task::add_text(const std::string& request) {
  for (const std::string& text : expand_request(request)) {
    const bool has_options = text.find(':') != std::string::npos;
    const std::string plain = has_options ? std::string(trim(text)) : normalized(text);
    if (std::ranges::count(texts_, plain) > 0) continue;
    std::shared_ptr<Metric> metric = make_metric(text);
    const auto rival = std::ranges::find(metrics_, name_of(metric), name_of);
    if (rival != metrics_.end()) {
      const size_t place = rival - metrics_.begin();
      // The request without options keeps the short name, whichever comes first.
      if (has_options) {
        metric->set_name(plain);
      } else if (!texts_[place].empty()) {
        metrics_[place]->set_name(texts_[place]);
      }
    }
    add_metric(std::move(metric));
    texts_.back() = plain;
  }
}

void Task::add_metric(std::shared_ptr<Metric> metric) {
  const MetricInfo& info = metric->info();
  if (info.name.empty()) fail("a metric has no name");
  if (std::ranges::count(metrics_, info.name, name_of) > 0)
    fail("two metrics are called {:?}; give one another name", info.name);
  if (data_.empty() && (info.needs_data || dynamic_cast<StatefulMetric*>(metric.get()) != nullptr))
    fail("{} needs data", info.name);
  texts_.emplace_back();
  metrics_.push_back(std::move(metric));
}

}  // namespace torchsmash
