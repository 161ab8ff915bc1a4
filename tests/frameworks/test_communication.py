"""Names as the libraries' sources spell them."""

import pytest

from optap.frameworks.communication import is_communication
from support import assert_one_clear_line, cli

EXCHANGES = """
ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)
_Z23ncclDevKernel_Generic_124ncclDevKernelArgsStorageILm4096EE
void rcclGenericKernel<1, false>(ncclDevKernelArgsStorage<4096ul>)
mscclKernel_Sum_half_Simple_false
void own_kernel<float>(ncclDevComm, float*)
void deep_ep::internode::dispatch<false, 8>(int4*)
void deep_ep::intranode::cached_notify_combine<8>(void**)
void deep_ep::legacy::internode_ll::combine<false, 7168>(void*)
void deep_ep::elastic::hybrid_dispatch_impl<true>(void*)
void deep_ep::elastic::barrier_impl<8>(void*)
_ZN7deep_ep9internode8dispatchILi8EEEvP4int4
void uccl::internode_ll::dispatch<true>(void*)
void hybrid_ep::dispatch_kernel<128, 8>(hybrid_ep::DispatchArgs)
notify_dispatch
void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)
void quickreduce::allreduce_prototype_twoshot<half>(half const*)
void tensorrt_llm::kernels::moe_comm::moeA2ADispatchKernel<8>(int const*)
void tensorrt_llm::kernels::lowPrecisionTwoShotAllReduceKernel<half>(Params)
void flashinfer::trtllm_alltoall::moeAllToAllKernel(MoeEpWorldInfo)
void flashinfer::trtllm_mnnvl_allreduce::oneshotAllreduceFusionKernel<8>(float*)
void flashinfer::comm::pcie_ipc::ipc_rsag_push_param_kernel<half>(Params)
void (anonymous namespace)::dispatchKernel<10u, true, true>(int*)
_ZN12_GLOBAL__N_113combineKernelIffLm32ELb1ELb1EEEvPT0_
void a2a_combine_recv_kernel<8>(unsigned long)
void barrier_on_stream_kernel_threadgroup<(threadgroup_t)1>(int)
nvshmemi_proxy_rma_entrypoint(void*)
void mscclpp::executionKernel<float>(int)
kuserbuffers_pushrecv(int, int)
void userbuffers_fp16_sum_inplace_gpu_mc_rs<8>(int)
void aiter::reduce_scatter_cross_device_store<half, 8>(aiter::RankData*)
void aiter::allgather_vec<half, 8>(aiter::RankData*)
void mori::moe::EpDispatchInterNodeV1Kernel<half>(Args)
EpCombineIntraNodeKernel_bf16
c10d::symmetric_memory::put_signal_kernel(unsigned int**)
void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(c10::BFloat16*)
c10d::nvshmem_extension::allToAllV(void*)
aclnnMoeDistributeDispatchV2_MoeDistributeDispatchV2_MoeDistributeDispatchV2
MoeDistributeCombineAddRmsNorm
CamMoeCombineNormal
NotifyDispatch
hcom_send__1_0_1
"""
COMPUTE = """
void deep_ep::legacy::layout::get_dispatch_layout<256, 4, 8>(long const*)
void deep_gemm::sm90_fp8_gemm_1d2d_impl<0u>(float*)
void flash::flash_fwd_splitkv_combine_kernel<Traits>(Params)
void cutlass::device_kernel<flash::FlashAttnFwdCombine<flash::Allreduce<4> > >(Params)
void flashinfer::trtllm_alltoall::moe_prepare::computeCumsumDevice(int*)
void flashinfer::trtllm_allreduce::reduce_fusion::rms_norm_kernel<half>(Params)
triton_poi_fused_all_gather_into_tensor_mul_3
void at::native::_scatter_gather_elementwise_kernel<128, 4>(int)
void small_reduce_kernel<float>(float*)
asyncClusterCopy
aclnnAll_ReduceAll_ReduceAll
MatmulAllReduce
DispatchFFNCombine
MoeInitRouting
"""


@pytest.mark.parametrize(("names", "expected"), [(EXCHANGES, True), (COMPUTE, False)], ids=["exchanges", "compute"])
def test_shipped_patterns(names, expected):
    assert [name for name in names.strip().splitlines() if is_communication(name) != expected] == []


@pytest.fixture
def report(tmp_path, monkeypatch):
    trace, own = tmp_path / "7_kernel_trace.csv", tmp_path / "own.toml"
    trace.write_text("Agent_Id,Kernel_Name,Start_Timestamp,End_Timestamp\n1,my_ring,10,13\n1,local_allreduce,20,27\n")
    monkeypatch.setenv("OPTAP_COMMUNICATION", str(own))

    def report(patterns):
        own.write_text(patterns)
        return cli("report", trace, "--by", "device", "--format", "csv")

    return report


def test_a_users_patterns_come_first(report):
    header, row = report("[mine]\nkernels = ['^my_']\ncompute = ['^local_']").stdout.splitlines()
    times = dict(zip(header.split(","), row.split(","), strict=True))
    assert (times["communication_ns"], times["compute_ns"]) == ("3", "7")


@pytest.mark.parametrize("patterns", ["[mine]\nkernels = ['(']", "[mine]\nkernel = []", "kernels = ['a']", "["])
def test_wrong_patterns_are_refused(report, patterns):
    assert_one_clear_line(report(patterns), "own.toml")
