//! Buffers that are reused, and the floats inside candle's tensors.
//!
//! A fresh large allocation is paid for in page faults, a third of PyTorch's time on this network.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use candle_core::{CpuStorage, Device, InplaceOp1, Layout, Storage, StorageRef, Tensor};

use super::vector::{LANES, Line};
use crate::kernels::Features;

/// The idle floats beyond which the oldest are freed whenever a new buffer is needed: 2 GiB.
const MOST_IDLE: usize = 1 << 29;

/// The idle buffers of one engine, oldest first, each with the thread that used it last.
#[derive(Clone, Default)]
pub struct Pool(Arc<Mutex<Vec<Idle>>>);

type Idle = (Vec<f32>, Option<usize>);

impl Pool {
    /// A buffer of `lines` lines that holds leftovers.
    pub fn take(&self, lines: usize) -> Buffer {
        let (needed, thread) = ((lines + 1) * LANES, rayon::current_thread_index());
        let mut idle = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // The newest of this thread is the likeliest to be in its cache.
        let fitting = (0..idle.len()).rev().filter(|&index| (needed..=2 * needed).contains(&idle[index].0.len()));
        let floats = match fitting.min_by_key(|&index| (idle[index].0.len(), idle[index].1 != thread)) {
            Some(index) => idle.remove(index).0,
            None => {
                while idle.iter().map(|(floats, _)| floats.len()).sum::<usize>() > MOST_IDLE {
                    idle.remove(0);
                }
                allocate(needed)
            }
        };
        let start = floats.as_ptr().align_offset(size_of::<Line>());
        Buffer { floats, range: start..start + lines * LANES, pool: self.clone() }
    }

    /// A buffer of `lines` lines of zeros.
    pub fn zeros(&self, lines: usize) -> Buffer {
        let mut buffer = self.take(lines);
        buffer.fill([0.0; LANES]);
        buffer
    }

    /// A buffer that [`Buffer::into_features`] can give these dimensions.
    pub fn take_for(&self, dims: [usize; 4]) -> Buffer {
        self.take(dims.iter().product::<usize>().div_ceil(LANES))
    }

    fn put(&self, floats: Vec<f32>) {
        if !floats.is_empty() {
            self.0.lock().unwrap_or_else(PoisonError::into_inner).push((floats, rayon::current_thread_index()));
        }
    }
}

/// Lends `work` lines that hold leftovers: those that this thread used last, which are likely still in its cache.
pub fn with_scratch<R>(lines: usize, work: impl FnOnce(&mut [Line]) -> R) -> R {
    thread_local!(static STACK: RefCell<Vec<Vec<f32>>> = RefCell::default());
    let needed = (lines + 1) * LANES;
    let mut floats =
        STACK.with_borrow_mut(Vec::pop).filter(|floats| floats.len() >= needed).unwrap_or_else(|| allocate(needed));
    let start = floats.as_ptr().align_offset(size_of::<Line>());
    let result = work(&mut floats[start..].as_chunks_mut().0[..lines]);
    STACK.with_borrow_mut(|stack| stack.push(floats));
    result
}

/// Asks Linux for huge pages, which fault 512 times less often and spare the TLB.
fn allocate(length: usize) -> Vec<f32> {
    let floats = vec![0.0; length];
    #[cfg(target_os = "linux")]
    if length >= 1 << 19 {
        let pages = floats.as_ptr().cast::<u8>();
        let skipped = pages.align_offset(1 << 16);
        // SAFETY: the range lies in the vector, and the advice changes no contents. If it is refused we run slower.
        unsafe { libc::madvise(pages.add(skipped).cast_mut().cast(), 4 * length - skipped, libc::MADV_HUGEPAGE) };
    }
    floats
}

/// Lines aligned to the cache, which return to their pool when dropped.
pub struct Buffer {
    floats: Vec<f32>,
    range: Range<usize>,
    pool: Pool,
}

impl Buffer {
    /// The buffer as a tensor, without a copy. It returns to the pool with the last clone of the features.
    pub fn into_features(mut self, dims: [usize; 4]) -> Result<Features> {
        let (floats, pool) = (std::mem::take(&mut self.floats), self.pool.clone());
        let whole = Tensor::from_vec(floats, ((),), &Device::Cpu)?;
        let tensor = whole.narrow(0, self.range.start, dims.iter().product())?.reshape(&dims)?;
        let recycle = move |tensor: &Tensor| {
            // On failure the memory is simply freed.
            let _ = with_storage(tensor, |floats, _| pool.put(std::mem::take(floats)));
        };
        Ok(Features::with_recycling(tensor, Some(Box::new(recycle))))
    }
}

impl Deref for Buffer {
    type Target = [Line];

    fn deref(&self) -> &[Line] {
        self.floats[self.range.clone()].as_chunks().0
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [Line] {
        self.floats[self.range.clone()].as_chunks_mut().0
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.put(std::mem::take(&mut self.floats));
    }
}

/// The floats of a contiguous f32 tensor on the CPU, borrowed.
pub struct Floats<'a>(StorageRef<'a>, Range<usize>);

impl<'a> Floats<'a> {
    pub fn of(tensor: &'a Tensor) -> Result<Self> {
        let (storage, layout) = tensor.storage_and_layout();
        let range = layout.contiguous_offsets().filter(|_| matches!(*storage, Storage::Cpu(CpuStorage::F32(_))));
        let (start, end) =
            range.with_context(|| format!("expected contiguous f32 on the CPU, found {:?}", tensor.dims()))?;
        Ok(Self(storage, start..end))
    }
}

impl Deref for Floats<'_> {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match &*self.0 {
            Storage::Cpu(CpuStorage::F32(floats)) => &floats[self.1.clone()],
            _ => unreachable!("the type was checked"),
        }
    }
}

/// Changes the floats of a contiguous f32 tensor in place.
pub fn modify<R>(tensor: &Tensor, change: impl FnOnce(&mut [f32]) -> R) -> Result<R> {
    with_storage(tensor, |floats, range| change(&mut floats[range]))
}

fn with_storage<R>(tensor: &Tensor, change: impl FnOnce(&mut Vec<f32>, Range<usize>) -> R) -> Result<R> {
    struct Once<F, R>(Cell<Option<F>>, Cell<Option<R>>);

    impl<R, F: FnOnce(&mut Vec<f32>, Range<usize>) -> R> InplaceOp1 for Once<F, R> {
        fn name(&self) -> &'static str {
            "modify"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
            if let (CpuStorage::F32(floats), Some((start, end))) = (storage, layout.contiguous_offsets()) {
                self.1.set(self.0.take().map(|change| change(floats, start..end)));
            }
            Ok(())
        }
    }

    let once = Once(Cell::new(Some(change)), Cell::new(None));
    tensor.inplace_op1(&once)?;
    once.1.take().with_context(|| format!("expected contiguous f32 on the CPU, found {:?}", tensor.dims()))
}

/// A slice that several threads write, each in places of its own that no simple split describes.
#[derive(Clone, Copy)]
pub struct Disjoint<'a>(*mut f32, usize, PhantomData<&'a mut [f32]>);

// SAFETY: it stands for a `&mut [f32]`, and the callers of `part` keep their threads apart.
unsafe impl Sync for Disjoint<'_> {}

impl<'a> Disjoint<'a> {
    pub fn new(lines: &'a mut [Line]) -> Self {
        Self(lines.as_mut_ptr().cast(), lines.len() * LANES, PhantomData)
    }

    /// # Safety
    /// No other live part may overlap this one.
    #[inline(always)]
    pub unsafe fn part(self, start: usize, length: usize) -> &'a mut [f32] {
        assert!(start + length <= self.1);
        // SAFETY: the range is inside the slice, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.0.add(start), length) }
    }

    /// For prefetching.
    #[inline(always)]
    pub fn address(self, index: usize) -> *const f32 {
        self.0.wrapping_add(index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_reused_unless_its_tensor_was_handed_out() {
        let (pool, dims) = (Pool::default(), [1, 2, 2, 16]);
        let first = pool.zeros(4);
        let address = first.as_ptr();
        drop(first.into_features(dims).unwrap());
        let second = pool.take(4);
        assert_eq!(second.as_ptr(), address);
        let kept = second.into_features(dims).unwrap().tensor().unwrap();
        pool.take(4).fill([1.0; LANES]);
        assert_eq!(kept.sum_all().unwrap().to_scalar::<f32>().unwrap(), 0.0);
    }
}
