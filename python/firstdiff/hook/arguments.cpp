// They become JSON, which reproduce.py reads. Python's numbers are text, to keep NaN and every bit.
#include "arguments.h"

#include <algorithm>
#include <cstring>

namespace firstdiff {
namespace {

thread_local std::string noted_arguments;

std::string json_text(std::string_view text) {
    std::string quoted = "\"";
    for (const char c : text) {
        char escape[sizeof "\\u0000"];
        snprintf(escape, sizeof escape, "\\u%04x", static_cast<unsigned char>(c));
        const bool is_plain = static_cast<unsigned char>(c) >= ' ' && c != '"' && c != '\\';
        quoted += is_plain ? std::string(1, c) : escape;
    }
    return quoted + '"';
}

std::string json_real(double value) {
    char text[32];
    snprintf(text, sizeof text, "%.17g", value);
    // The job may have set a locale with a decimal comma.
    std::replace(text, text + strlen(text), ',', '.');
    return json_text(text);
}

std::string tagged(std::string_view tag, const std::string &value) {
    return "{" + json_text(tag) + ":" + value + "}";
}

template <typename Range, typename Describe>
std::string json_list(const Range &range, const Describe &describe) {
    std::string list;
    for (const auto &element : range) {
        list += (list.empty() ? "" : ",") + describe(element);
    }
    return "[" + list + "]";
}

std::string json_complex(double real, double imaginary) {
    return tagged("complex", "[" + json_real(real) + "," + json_real(imaginary) + "]");
}

std::string json_number(const c10::TensorImpl *number, fd_dtype dtype) {
    if (dtype == FD_INT64) {
        return std::to_string(*static_cast<const int64_t *>(number->data()));
    }
    const double value = fd_dtype_value(dtype, number->data());
    if (dtype == FD_BOOL) {
        return value != 0 ? "true" : "false";
    }
    return tagged("float", json_real(value));
}

std::string json_tensor(const at::TensorBase &tensor, Use use) {
    const c10::TensorImpl *impl = tensor.unsafeGetTensorImpl();
    const fd_dtype dtype = dtype_of(tensor.scalar_type());
    if (!dense_storage(impl) || !dtype || tensor.is_quantized() || tensor.is_conj() ||
        tensor.is_neg()) {
        return tagged("unknown", json_text("a tensor that is not plain and dense"));
    }
    if (use == Use::reads && impl->is_wrapped_number() && tensor.is_cpu() && !tensor.is_complex()) {
        return json_number(impl, dtype);
    }
    const auto number = [](int64_t value) { return std::to_string(value); };
    return tagged("tensor", "{\"dtype\":" + json_text(fd_dtype_name(dtype)) +
                                ",\"device\":" + json_text(tensor.device().str()) +
                                ",\"shape\":" + json_list(tensor.sizes(), number) +
                                ",\"strides\":" + json_list(tensor.strides(), number) +
                                ",\"offset\":" + number(tensor.storage_offset()) + "}");
}

std::string json_value(const c10::IValue &value, Use use) {
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) {
        return "null";
    }
    if (value.isTensor()) {
        return json_tensor(value.toTensor(), use);
    }
    if (value.isList()) {
        return json_list(value.toListRef(),
                         [&](const c10::IValue &element) { return json_value(element, use); });
    }
    if (value.isInt()) {
        return use == Use::dtype
                   ? tagged("dtype", json_text(fd_dtype_name(dtype_of(value.toScalarType()))))
                   : std::to_string(value.toInt());
    }
    if (value.isBool()) {
        return value.toBool() ? "true" : "false";
    }
    if (value.isDouble()) {
        return tagged("float", json_real(value.toDouble()));
    }
    if (value.isComplexDouble()) {
        return json_complex(value.toComplexDouble().real(), value.toComplexDouble().imag());
    }
    if (value.isDevice()) {
        return tagged("device", json_text(value.toDevice().str()));
    }
    return value.isString() ? json_text(value.toStringRef())
                            : tagged("unknown", json_text(value.tagKind()));
}

} // namespace

void note_arguments(const Rule &rule, Values inputs) {
    const Uses &uses = uses_of(rule, inputs);
    std::string members;
    for (size_t slot = 0; slot < inputs.size(); slot++) {
        members += (slot ? "," : "") + json_text(rule.names[slot]) + ":" +
                   json_value(inputs[slot], uses[slot]);
    }
    noted_arguments = "{" + members + "}";
}

} // namespace firstdiff

// For _record/replay.py, on the thread that ran the op.
extern "C" FD_API const char *fd_hook_arguments() { return firstdiff::noted_arguments.c_str(); }
