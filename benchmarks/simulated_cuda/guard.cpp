// What torch's C++ side asks of CUDA while fake tensors are indexed, copied and differentiated. No Python patch gets there.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

// From reducer_timer.hpp, which brings in so much that it is slow to compile. No timer is ever made here.
namespace c10d {
class Timer {};
c10::Registry<c10::DeviceType, std::unique_ptr<Timer>, c10::Device>* TimerRegistry();
}  // namespace c10d

namespace {
using namespace c10;

struct Guard : impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  Device exchangeDevice(Device) const override { return getDevice(); }
  Device getDevice() const override { return Device(DeviceType::CUDA, 0); }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, getDevice()); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};
}  // namespace

// Before `import torch`. The first hooks that torch asks for stay, even when a CUDA build registers its own later.
extern "C" void register_hooks() {
  at::CUDAHooksRegistry()->Register(
      "CUDAHooks", [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); }, c10::REGISTRY_FALLBACK);
  at::detail::getCUDAHooks();
}

// After `import torch`, since a CUDA build registers its own guard as it loads and the last one counts.
extern "C" void register_guard() {
  impl::DeviceGuardImplRegistrar(DeviceType::CUDA, new Guard());
  // DDP would time its first steps with real CUDA events.
  c10d::TimerRegistry()->Register(
      DeviceType::CUDA, [](Device) { return std::unique_ptr<c10d::Timer>(); }, REGISTRY_PREFERRED);
}
