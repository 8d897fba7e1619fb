// What any CUDA host already has: memory, streams and graphs.
#pragma once

#include <cuda_runtime_api.h>
#include <normfuse/normfuse.h>

#include <stdexcept>
#include <utility>
#include <vector>

constexpr DLDevice kGpu = {kDLCUDA, 0};

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// A contiguous array on the GPU, and the DLTensor that describes it.
class Array {
 public:
  Array(std::vector<int64_t> shape, DLDataType dtype) : shape_(std::move(shape)) {
    bytes_ = dtype.bits / 8;
    for (const int64_t size : shape_) bytes_ *= size;
    tensor = {nullptr, kGpu, static_cast<int32_t>(shape_.size()), dtype, shape_.data(), nullptr, 0};
    check(cudaMalloc(&tensor.data, bytes_));
  }
  Array(std::vector<int64_t> shape, const std::vector<uint16_t>& bf16)
      : Array(std::move(shape), normfuse::kBFloat16) {
    check(cudaMemcpy(tensor.data, bf16.data(), bytes_, cudaMemcpyHostToDevice));
    check(cudaDeviceSynchronize());  // a copy from pageable memory can return before it lands
  }
  Array(const Array&) = delete;
  ~Array() { cudaFree(tensor.data); }

  void fill_with_nan(cudaStream_t stream) {
    check(cudaMemsetAsync(tensor.data, 0xFF, bytes_, stream));
  }

  std::vector<uint16_t> read() const {
    std::vector<uint16_t> bf16(bytes_ / 2);
    check(cudaMemcpy(bf16.data(), tensor.data, bytes_, cudaMemcpyDeviceToHost));
    return bf16;
  }

  DLTensor tensor;

 private:
  std::vector<int64_t> shape_;
  size_t bytes_;
};

// A stream, and a graph captured from it.
class Stream {
 public:
  Stream() { check(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking)); }
  Stream(const Stream&) = delete;
  ~Stream() {
    if (graph_) cudaGraphExecDestroy(graph_);
    cudaStreamDestroy(handle);
  }

  template <class Work>
  void capture(Work work) {
    cudaGraph_t graph;
    check(cudaStreamBeginCapture(handle, cudaStreamCaptureModeGlobal));
    work();
    check(cudaStreamEndCapture(handle, &graph));
    check(cudaGraphInstantiateWithFlags(&graph_, graph, 0));
    check(cudaGraphDestroy(graph));
    // Left to the first replay, the upload could wait on a rank that is waiting for this one.
    check(cudaGraphUpload(graph_, handle));
    check(cudaStreamSynchronize(handle));
  }

  void replay() { check(cudaGraphLaunch(graph_, handle)); }

  cudaStream_t handle;

 private:
  cudaGraphExec_t graph_ = nullptr;
};
