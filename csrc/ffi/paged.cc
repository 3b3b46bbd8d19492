// The handler of paged attention. The last batch axis is the KV heads, and any before it come from vmap.
#include <climits>

#include "ffi/handler.h"
#include "paged/plan.h"

namespace jfa::paged {
namespace {

int bytes_of(DType dtype) {
  if (dtype == DType::kFloat8E4m3fn) return 1;
  return dtype == DType::kBfloat16 || dtype == DType::kFloat16 ? 2 : 4;
}

void check_at_most(const std::string& what, int64_t count, int64_t limit) {
  if (count > limit) {
    throw Unsupported("the call has " + std::to_string(count) + " " + what,
                      "The kernels take at most " + std::to_string(limit));
  }
}

// One problem for each index of the vmapped axes. They are launched in turn.
class Attention : public Handler {
 public:
  explicit Attention(Call& call) {
    Params p = read_sizes(call);
    p.scale = call.attribute<float>("scale");
    p.soft_cap = call.attribute<float>("soft_cap");
    const int window = call.attribute<int32_t>("window");
    p.window = window < 0 ? kMaxKeys : smaller(window, kMaxKeys);
    problems_.assign(call.batch_size() / p.kv_heads, p);

    // The problems share a workspace. But where XLA may split the call, Python cannot tell heads from
    // problems, and counts on a size in proportion to both.
    workspaces_ = call.attribute<bool>("may_be_split") ? problems_.size() : 1;

    using enum DType;
    const int64_t t = p.tokens, g = p.heads_per_kv, n = p.sequences;
    read(call, "query", &Params::query, p.dtype, {t, g, p.key_dim});
    read(call, "key_pages", &Params::key_pages, p.page_dtype, {p.pages, p.page_size, p.key_dim});
    read(call, "page_table", &Params::page_table, kInt32, {n, p.table_width});
    read(call, "lengths", &Params::lengths, kInt32, {n});
    read(call, "out", &Params::out, p.dtype, {t, g, p.value_dim});
    auto read_option = [&](std::string_view name, auto field, DType dtype, const Shape& trailing) {
      if (call.has(name)) read(call, name, field, dtype, trailing);
    };
    read_option("value_pages", &Params::value_pages, p.page_dtype, {p.pages, p.page_size, p.value_dim});
    read_option("query_starts", &Params::query_starts, kInt32, {n + 1});
    read_option("window", &Params::traced_window, kInt32, {});
    read_option("key_scale", &Params::key_scales, kFloat32, {});
    read_option("value_scale", &Params::value_scales, kFloat32, {});
    read_option("sinks", &Params::sinks, kFloat32, {g});
    read_option("lse", &Params::lse, kFloat32, {t, g});
  }

  std::vector<Plan> plan(Gpu gpu) const override {
    std::vector<Plan> plans = plan_paged(problems_[0], gpu);
    for (Plan& plan : plans) plan.workspace_bytes *= workspaces_;
    return plans;
  }

  void launch(const Plan& plan, void* workspace, Stream stream) const override {
    for (Params problem : problems_) {
      problem.workspace = workspace;
      launch_paged(problem, plan, stream);
    }
  }

 private:
  static Params read_sizes(Call& call) {
    const Shape pages = call.split_batch("key_pages", 3), table = call.split_batch("page_table", 2);
    const int64_t value_dim = call.split_batch("out", 1)[0];
    const Shape query = call.split_batch("query", 3);
    if (call.batch_shape().empty() || call.batch_size() < 1) fail("there are no heads");
    if (count_elements(query) * value_dim < 1 || count_elements(pages) < 1 || count_elements(table) < 1)
      fail("an array is empty");
    const int64_t kv_heads = call.batch_shape().back();
    check_at_most("pairs of a token and a head", query[0] * query[1] * kv_heads, INT_MAX / 4);
    check_at_most("pairs of a sequence and a head", table[0] * query[1] * kv_heads, INT_MAX / 4);
    check_at_most("slots in a sequence's pages", table[1] * pages[1], kMaxKeys);
    check_at_most("slots in all pages", pages[0] * pages[1], INT_MAX);

    Params p{};
    p.dtype = read_kernel_dtype(call, "query"), p.page_dtype = call["key_pages"].dtype;
    p.tokens = query[0], p.kv_heads = kv_heads, p.heads_per_kv = query[1];
    p.key_dim = query[2], p.value_dim = value_dim;
    p.pages = pages[0], p.page_size = pages[1], p.sequences = table[0], p.table_width = table[1];
    if (p.page_dtype != p.dtype && p.page_dtype != DType::kFloat8E4m3fn) fail("the pages have a wrong dtype");
    if (!call.has("query_starts") && p.tokens < p.sequences) fail("there are fewer tokens than sequences");
    if (!call.has("value_pages") && p.value_dim > p.key_dim) fail("the values are wider than the keys");
    if (p.page_size % kPageMultiple != 0) {
      throw Unsupported("a page holds " + std::to_string(p.page_size) + " tokens",
                        "Use a multiple of " + std::to_string(kPageMultiple));
    }
    const int multiple = 16 / bytes_of(p.page_dtype);
    for (int dim : {p.key_dim, p.value_dim}) {
      if (dim % multiple == 0) continue;
      throw Unsupported(
          "the head dimension is " + std::to_string(dim),
          "Pad the queries and the pages with zeros to a multiple of " + std::to_string(multiple));
    }
    return p;
  }

  // Points `field` of each problem into a buffer. A vmapped axis of size 1 is shared. The integer arrays
  // have the axis of heads only so that XLA can shard them, and there it may have size 1 too.
  template <class T>
  void read(Call& call, std::string_view name, T* Params::* field, DType dtype, const Shape& trailing) {
    const Buffer& buffer = call[name];
    const Shape& batch = call.batch_shape();
    Shape expected = batch;
    const bool is_result = !std::is_const_v<T>;
    for (size_t axis = 0; axis < smaller(batch.size(), buffer.shape.size()); ++axis) {
      const bool may_share = !is_result && (axis + 1 < batch.size() || dtype == DType::kInt32);
      if (may_share && buffer.shape[axis] == 1) expected[axis] = 1;
    }
    const int64_t problem_bytes = expected.back() * count_elements(trailing) * bytes_of(dtype);
    expected.insert(expected.end(), trailing.begin(), trailing.end());
    if (buffer.shape != expected || buffer.dtype != dtype) {
      fail(std::string(name) + " is " + std::string(name_of(buffer.dtype)) + to_string(buffer.shape) +
           "; expected " + std::string(name_of(dtype)) + to_string(expected));
    }
    for (size_t index = 0; index < problems_.size(); ++index) {
      int64_t offset = 0, stride = problem_bytes, rest = index;
      for (int axis = int(batch.size()) - 2; axis >= 0; rest /= batch[axis], stride *= expected[axis--]) {
        offset += rest % batch[axis] % expected[axis] * stride;
      }
      problems_[index].*field = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(buffer.data) + offset);
    }
  }

  std::vector<Params> problems_;
  int64_t workspaces_;
};

const HandlerRegistration<Attention> registration("jfa_paged_attention");

}  // namespace
}  // namespace jfa::paged
