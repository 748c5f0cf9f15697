//! The GPU as the driver shows it: its stream, its memory and its kernels.
//!
//! Every engine on one GPU shares one stream, and memory is taken and returned in that stream's order. So a tensor
//! may be dropped as soon as the last kernel that uses it has been launched.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, bail, ensure};
use candle_core::cuda::cudarc::driver::{
    CudaContext, CudaFunction, CudaGraph, CudaModule, CudaStream, DevicePtr, DeviceRepr, DriverError, result, sys,
};
use candle_core::cuda::cudarc::nvrtc::Ptx;
use candle_core::cuda::{CudaDType, CudaStorage, CudaStorageSlice};
use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Shape, Storage, Tensor};
use half::bf16;

/// Launches a kernel: `launch!(gpu, name, grid, block; arguments)`. The caller answers for the arguments' types, and
/// for every address that the kernel reaches through them.
macro_rules! launch {
    ($gpu:expr, $name:expr, $grid:expr, $block:expr; $($argument:expr),+) => {
        $gpu.launch($name, $grid, $block, &mut [$(std::ptr::from_ref(&$argument) as *mut std::ffi::c_void),+])
    };
}
pub(super) use launch;

thread_local! {
    /// The stream on which this thread is recording a graph. Other threads go on using the shared one.
    static RECORDING: RefCell<Option<Arc<CudaStream>>> = const { RefCell::new(None) };
}

/// One GPU, with the kernels of one number format.
pub struct Gpu {
    pub device: Device,
    pub multiprocessors: usize,
    stream: Arc<CudaStream>,
    module: Arc<CudaModule>,
    /// Each kernel used so far, with the bytes of dynamic shared memory that it asks for.
    kernels: Mutex<HashMap<String, (CudaFunction, u32)>>,
}

impl Gpu {
    pub fn open(index: usize, kernels: &[u8]) -> Result<Self> {
        let count = CudaContext::device_count()
            .map_err(|error| anyhow!("the NVIDIA driver finds no GPU ({:?}); use `--device cpu`", error.0))?;
        ensure!(index < count as usize, "there is no GPU {index}; this machine shows {count}, numbered from 0");
        let device = shared_device(index)?;
        let stream = device.as_cuda_device()?.cuda_stream();
        let context = stream.context();
        let (major, minor) = context.compute_capability()?;
        ensure!(
            major >= 8,
            "the {} has compute capability {major}.{minor}, and detfill needs 8.0 or more; use `--device cpu`",
            context.name()?
        );
        let module = context.load_module(Ptx::from_binary(kernels.to_vec()));
        let module = module.context("the NVIDIA driver cannot load the kernels; it may be older than the toolkit")?;
        let count = context.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        Ok(Self { device, multiprocessors: count as usize, stream, module, kernels: Mutex::default() })
    }

    pub fn name(&self) -> String {
        self.stream.context().name().unwrap_or_else(|_| "GPU".into())
    }

    pub fn has_kernel(&self, name: &str) -> bool {
        self.module.load_function(name).is_ok()
    }

    pub fn stream(&self) -> Arc<CudaStream> {
        RECORDING.with_borrow(Clone::clone).unwrap_or_else(|| self.stream.clone())
    }

    /// The bytes that new tensors could take.
    pub fn free_memory(&self) -> Result<usize> {
        use sys::CUmemPool_attribute::{CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, CU_MEMPOOL_ATTR_USED_MEM_CURRENT};
        let (context, mut reserved, mut used) = (self.stream.context(), 0u64, 0u64);
        let (free, _) = context.mem_get_info()?;
        // SAFETY: both attributes are 64-bit counts.
        unsafe {
            let pool = result::device::get_default_mem_pool(context.cu_device())?;
            result::mem_pool::get_attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, (&raw mut reserved).cast())?;
            result::mem_pool::get_attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, (&raw mut used).cast())?;
        }
        Ok(free + reserved.saturating_sub(used) as usize)
    }

    /// A tensor of f32 or bf16 values, for a kernel to fill.
    pub fn empty(&self, dtype: DType, shape: impl Into<Shape>) -> Result<Tensor> {
        let shape = shape.into();
        let storage = match dtype {
            DType::BF16 => self.storage::<bf16>(shape.elem_count()),
            _ => self.storage::<f32>(shape.elem_count()),
        };
        Ok(Tensor::from_storage(Storage::Cuda(storage?), shape, BackpropOp::none(), false))
    }

    fn storage<T: CudaDType + DeviceRepr>(&self, count: usize) -> Result<CudaStorage> {
        // SAFETY: every bit pattern is a float, and the host cannot see the values before a kernel has written them.
        let values = unsafe { self.stream().alloc::<T>(count.max(1)) }.map_err(|error| self.explain(error))?;
        Ok(CudaStorage::wrap_cuda_slice(values, self.device.as_cuda_device()?.clone()))
    }

    fn explain(&self, error: DriverError) -> anyhow::Error {
        if error.0 != sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return error.into();
        }
        anyhow!(
            "the {} is out of memory ({:.0} GiB in all); use a smaller batch or picture size, or stop other programs on it",
            self.name(),
            self.stream.context().total_mem().unwrap_or(0) as f64 / f64::from(1 << 30)
        )
    }

    /// See [`launch!`].
    pub fn launch(&self, name: &str, grid: [usize; 3], block: [usize; 2], arguments: &mut [*mut c_void]) -> Result<()> {
        self.stream.context().bind_to_thread()?;
        let mut kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        if !kernels.contains_key(name) {
            kernels.insert(name.into(), self.load(name)?);
        }
        let (kernel, shared) = &kernels[name];
        let (grid, block) = (grid.map(|side| side as u32).into(), (block[0] as u32, block[1] as u32, 1));
        // SAFETY: the operators pass each kernel its own parameters, with addresses of live tensors whose sizes the
        // engine has checked.
        unsafe {
            result::launch_kernel(kernel.cu_function(), grid, block, *shared, self.stream().cu_stream(), arguments)
        }
        .map_err(|error| self.explain(error))
        .with_context(|| format!("cannot run the GPU kernel `{name}`"))
    }

    fn load(&self, name: &str) -> Result<(CudaFunction, u32)> {
        let kernel = self.module.load_function(name)?;
        let Ok(shared) = self.module.get_global(&format!("{name}_shared"), &self.stream) else {
            return Ok((kernel, 0));
        };
        let shared = bytemuck::pod_read_unaligned::<i32>(&self.stream.clone_dtoh(&shared)?);
        kernel.set_attribute(sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)?;
        Ok((kernel, shared as u32))
    }

    /// Records what `work` launches instead of running it. It must drop every tensor that it makes.
    pub fn record(&self, work: &dyn Fn() -> Result<()>) -> Result<Graph<'_>> {
        let stream = self.stream.context().new_stream()?;
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        RECORDING.set(Some(stream.clone()));
        let outcome = work();
        RECORDING.set(None);
        let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0));
        outcome?;
        Ok(Graph { gpu: self, graph: graph.map_err(|error| self.explain(error))? })
    }
}

/// Recorded launches, with the memory of their tensors.
pub struct Graph<'a> {
    gpu: &'a Gpu,
    graph: Option<CudaGraph>,
}

impl Graph<'_> {
    pub fn replay(&self) -> Result<()> {
        let graph = self.graph.as_ref().context("the GPU recorded nothing")?;
        self.gpu.stream.context().bind_to_thread()?;
        // SAFETY: the graph is alive, and whoever recorded it keeps the tensors that it uses from outside.
        let launched = unsafe { result::graph::launch(graph.cu_graph_exec(), self.gpu.stream.cu_stream()) };
        launched.map_err(|error| self.gpu.explain(error))
    }
}

impl Drop for Graph<'_> {
    /// Returns the memory, which the driver would keep for graphs alone.
    fn drop(&mut self) {
        let context = self.gpu.stream.context();
        context.record_err(self.gpu.stream.synchronize());
        self.graph = None;
        // SAFETY: this frees only what no running graph uses.
        context.record_err(unsafe { sys::cuDeviceGraphMemTrim(context.cu_device()) }.result());
    }
}

/// The one candle device of this process for a GPU.
fn shared_device(index: usize) -> Result<Device> {
    static DEVICES: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());
    let mut devices = DEVICES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(device) = devices.get(&index) {
        return Ok(device.clone());
    }
    let device = Device::new_cuda_with_stream(index).with_context(|| format!("cannot open GPU {index}"))?;
    let (cuda, mut unlimited) = (device.as_cuda_device()?, u64::MAX);
    // SAFETY: one stream orders all use of the device's tensors, so they need no events. The attribute is 64 bits
    // wide; it makes the pool keep freed memory, which is slow to map again.
    unsafe {
        cuda.disable_event_tracking();
        let pool = result::device::get_default_mem_pool(cuda.cuda_stream().context().cu_device())?;
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        result::mem_pool::set_attribute(pool, threshold, (&raw mut unlimited).cast())?;
    }
    devices.insert(index, device.clone());
    Ok(device)
}

/// Where a contiguous tensor starts in the GPU's memory.
pub fn address(tensor: &Tensor) -> Result<u64> {
    let (storage, layout) = tensor.storage_and_layout();
    let start = match &*storage {
        Storage::Cuda(CudaStorage { slice, .. }) if layout.is_contiguous() => match slice {
            CudaStorageSlice::F32(values) => values.device_ptr(values.stream()).0,
            CudaStorageSlice::BF16(values) => values.device_ptr(values.stream()).0,
            CudaStorageSlice::F64(values) => values.device_ptr(values.stream()).0,
            CudaStorageSlice::U32(values) => values.device_ptr(values.stream()).0,
            _ => bail!("no GPU kernel reads {tensor:?}"),
        },
        _ => bail!("expected contiguous values on the GPU, found {tensor:?}"),
    };
    Ok(start + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
}

/// The same, with null for no tensor.
pub fn optional_address(tensor: Option<&Tensor>) -> Result<u64> {
    tensor.map_or(Ok(0), address)
}
