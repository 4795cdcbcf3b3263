#include "python/native/ops/functions.h"

#include <nanobind/stl/string.h>

#include <utility>

#include "katydid/error.h"
#include "python/native/ops/tensor_call.h"

namespace katydid::python {
namespace {

namespace nb = nanobind;
namespace library = cuda::library;
using nb::handle;

std::optional<int64_t> optional_whole_number(const char* name, handle value) {
  return value.is_none() ? std::nullopt : std::optional(whole_number(name, value));
}

library::PagedBatch batch_of(TensorCall& call, handle table, handle lengths, handle starts) {
  return {call.input("block_table", table), call.input("cache_seqlens", lengths),
          call.optional("cu_seqlens_q", starts)};
}

library::Product product_of(TensorCall& call, handle a, handle b, handle out) {
  return {call.operand("a", "a[1]", a), call.operand("b", "b[1]", b), call.output("out", out)};
}

library::LatentQueries latent_queries_of(TensorCall& call, handle q, handle cache, handle scale, handle out) {
  return {call.input("q", q), call.input("kv_cache", cache), call.output("out", out),
          real_number("softmax_scale", scale)};
}

void quantize(TensorCall& call, handle x, handle out, handle power_of_two_scales) {
  const library::Argument input = call.input("x", x);
  call.run(library::quantize, input, call.operand("out", "out[1]", out, /*written=*/true),
           static_cast<bool>(nb::bool_(power_of_two_scales)));
}

void gemm(TensorCall& call, handle a, handle b, handle out) {
  call.run(library::multiply, product_of(call, a, b, out));
}

void grouped_gemm(TensorCall& call, handle a, handle b, handle m_indices, handle out) {
  library::Product product = product_of(call, a, b, out);
  product.m_indices = call.input("m_indices", m_indices);
  call.run(library::multiply, product);
}

void masked_gemm(TensorCall& call, handle a, handle b, handle masked_m, handle out, handle expected_m) {
  library::Product product = product_of(call, a, b, out);
  product.masked_m = call.input("masked_m", masked_m);
  product.expected_m = optional_whole_number("expected_m", expected_m);
  call.run(library::multiply, product);
}

void fused_moe(TensorCall& call, handle x, handle gate_up, handle down, handle ids, handle weights,
               handle out) {
  call.run(library::mix_experts,
           library::Mixture{call.input("x", x), call.operand("gate_up", "gate_up[1]", gate_up),
                            call.operand("down", "down[1]", down), call.input("topk_ids", ids),
                            call.input("topk_weights", weights), call.output("out", out)});
}

void paged_attention(TensorCall& call, handle q, handle keys, handle values, handle table, handle lengths,
                     handle out, handle starts, handle scale, handle window, handle sinks, handle key_scale,
                     handle value_scale) {
  call.run(library::attend,
           library::PagedAttention{
               call.input("q", q), call.input("k_cache", keys), call.input("v_cache", values),
               batch_of(call, table, lengths, starts), call.output("out", out),
               scale.is_none() ? std::nullopt : std::optional(real_number("softmax_scale", scale)),
               optional_whole_number("window", window), call.optional("sinks", sinks),
               real_number("k_scale", key_scale), real_number("v_scale", value_scale)});
}

void mla(TensorCall& call, handle q, handle cache, handle table, handle lengths, handle out, handle scale,
         handle starts) {
  const library::LatentQueries queries = latent_queries_of(call, q, cache, scale, out);
  call.run(library::attend_to_latents, queries, batch_of(call, table, lengths, starts));
}

void sparse_mla(TensorCall& call, handle q, handle cache, handle indices, handle out, handle scale) {
  const library::LatentQueries queries = latent_queries_of(call, q, cache, scale, out);
  call.run(library::attend_to_chosen_latents, queries, call.input("indices", indices));
}

void index_scores(TensorCall& call, handle q, handle cache, handle weights, handle table, handle lengths,
                  handle out, handle starts) {
  call.run(
      library::score_keys,
      library::IndexQueries{call.input("q", q), call.input("weights", weights), call.input("k_cache", cache),
                            batch_of(call, table, lengths, starts), call.output("out", out)});
}

void top_k(TensorCall& call, handle scores, handle lengths, handle out, handle table, handle page_size,
           handle starts) {
  call.run(library::choose_keys,
           library::KeyChoice{call.input("scores", scores),
                              {call.optional("block_table", table), call.input("cache_seqlens", lengths),
                               call.optional("cu_seqlens_q", starts)},
                              whole_number("page_size", page_size),
                              call.output("out", out)});
}

void sample(TensorCall& call, handle logits, handle seeds, handle positions, handle out, handle temperature,
            handle top_k, handle top_p, handle min_p) {
  call.run(library::sample,
           library::Sampling{call.input("logits", logits), call.input("seeds", seeds),
                             call.setting("positions", positions), call.setting("temperature", temperature),
                             call.setting("top_k", top_k), call.setting("top_p", top_p),
                             call.setting("min_p", min_p), call.output("out", out)});
}

template <typename... Arguments>
[[noreturn]] void raise(const char* type, const Arguments&... arguments) {
  const nb::object error = nb::module_::import_("katydid._errors").attr(type)(arguments...);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

// Python gives the stream and the workspace, and then the function's own arguments, all by position.
template <typename... Handles>
void define(nb::module_& module, const char* name, void (*function)(TensorCall&, Handles...)) {
  module.def(
      name,
      [function](handle stream, handle workspace, Handles... arguments) {
        try {
          TensorCall call(stream, workspace);
          function(call, arguments...);
        } catch (const InvalidRequest& error) {
          raise("InvalidRequest", std::string(error.what()), error.field());
        } catch (const Error& error) {
          raise("Error", std::string(error.what()));
        }
      },
      nb::arg().none(), nb::arg().none(), (static_cast<void>(sizeof(Handles)), nb::arg().none())...);
}

}  // namespace

void define_ops(nb::module_& module) {
  define(module, "quantize", quantize);
  define(module, "gemm", gemm);
  define(module, "grouped_gemm", grouped_gemm);
  define(module, "masked_gemm", masked_gemm);
  define(module, "fused_moe", fused_moe);
  define(module, "paged_attention", paged_attention);
  define(module, "mla", mla);
  define(module, "sparse_mla", sparse_mla);
  define(module, "index_scores", index_scores);
  define(module, "top_k", top_k);
  define(module, "sample", sample);
}

}  // namespace katydid::python
