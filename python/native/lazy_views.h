/* Lets lazily conjugated and negated tensors reach this backend as they are.
 *
 * c10d's operators do not declare their outputs. So PyTorch takes such a tensor for an input and
 * hands the backend a resolved clone, in which the result would be lost. Other backends cannot read
 * lazy views, and still get the clone. */
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/library.h>

namespace verbena
{

class LazyViewKernel final : public c10::OperatorKernel
{
  public:
    /* Once, at import. The registrations are never undone. */
    static void install()
    {
        c10::Dispatcher &dispatcher = c10::Dispatcher::singleton();
        auto *library = new torch::Library(torch::Library::IMPL, "c10d", {}, __FILE__, __LINE__);
        for (const c10::OperatorName &name : dispatcher.getAllOpNames()) {
            auto op = name.getNamespace() == "c10d" ? dispatcher.findSchema(name) : std::nullopt;
            auto group = op ? op->schema().argumentIndexWithName("process_group") : std::nullopt;
            if (!group)
                continue;
            for (auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
                auto kernel = torch::CppFunction::makeFromBoxedFunctor(
                    std::make_unique<LazyViewKernel>(key, *group));
                library->impl(c10::toString(name).c_str(), torch::dispatch(key, std::move(kernel)));
            }
        }
    }

    LazyViewKernel(c10::DispatchKey key, int group_index)
        : later_keys(c10::DispatchKeySet::FULL_AFTER, key), group_argument(group_index)
    {
    }

    void operator()(const c10::OperatorHandle &op, c10::DispatchKeySet keys, c10::Stack *stack)
    {
        auto arguments = stack->end() - std::ssize(op.schema().arguments());
        auto group = arguments[group_argument].toCustomClass<c10d::ProcessGroup>();
        bool ours =
            keys.has_backend(c10::BackendComponent::CUDABit)
                ? is_ours(*group, at::kCUDA)
                : keys.has_backend(c10::BackendComponent::CPUBit) && is_ours(*group, at::kCPU);
        if (!ours)
            std::for_each(arguments, stack->end(), resolve);
        op.redispatchBoxed(keys & later_keys, stack);
    }

  private:
    /* In place of PyTorch's own kernel, which 2.8 offers no way to call. */
    static void resolve(c10::IValue &argument)
    {
        auto plain = [](const at::Tensor &tensor) { return tensor.resolve_conj().resolve_neg(); };
        if (argument.isTensor() && argument.toTensor().defined()) {
            argument = plain(argument.toTensor());
        } else if (argument.isTensorList()) {
            std::vector<at::Tensor> tensors = argument.toTensorVector();
            std::ranges::transform(tensors, tensors.begin(), plain);
            argument = tensors;
        }
    }

    /* By name, since TORCH_DISTRIBUTED_DEBUG=DETAIL wraps the backend. */
    static bool is_ours(c10d::ProcessGroup &group, c10::DeviceType device)
    {
        try {
            return group.getBackend(device)->getBackendName() == "verbena";
        } catch (const c10::Error &) { /* it has none for the device, or one with no name */
            return false;
        }
    }

    const c10::DispatchKeySet later_keys;
    const int group_argument;
};

} // namespace verbena
