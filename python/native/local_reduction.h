/* Reduces several tensors of one rank to one, which then enters the allreduce. */
#pragma once

#include <ATen/ATen.h>

#include "shapes.h"

namespace verbena
{

/* Half types give fp32, so that they round only once, after the allreduce. */
inline at::Tensor reduce_locally(at::TensorList tensors, vb_op op)
{
    const at::Tensor &first = tensors[0];
    require_dense(first);
    /* Gloo divides only the first tensor, and by the number of ranks. */
    REQUIRE(op != VB_AVG, "AVG takes one tensor for each rank: use SUM, and divide");
    at::ScalarType type = first.scalar_type();
    if (first.is_floating_point() || first.is_complex())
        type = at::promote_types(type, at::kFloat);

    at::AutoDispatchBelowADInplaceOrView untracked;
    at::Tensor result = at::empty(first.sizes(), first.options().dtype(type)).copy_(first);
    for (const at::Tensor &tensor : tensors.slice(1))
        switch (op) {
        case VB_PROD:
            result.mul_(tensor);
            break;
        case VB_MIN:
            at::minimum_out(result, result, tensor);
            break;
        case VB_MAX:
            at::maximum_out(result, result, tensor);
            break;
        case VB_BAND:
            result.bitwise_and_(tensor);
            break;
        case VB_BOR:
            result.bitwise_or_(tensor);
            break;
        case VB_BXOR:
            result.bitwise_xor_(tensor);
            break;
        default:
            result.add_(tensor);
        }
    return result;
}

} // namespace verbena
