//! Zhang and Suen's thinning (1984), with the neighbourhoods that scikit-image deletes, which are not quite theirs.

use super::Bitmap;

const FIRST: [u8; 16] = [3, 6, 11, 12, 14, 131, 134, 143, 159, 161, 194, 198, 207, 227, 231, 243];
const SECOND: [u8; 15] = [24, 26, 56, 62, 63, 96, 104, 108, 126, 176, 192, 224, 248, 249, 252];
const BOTH: [u8; 20] = [7, 10, 15, 28, 30, 31, 40, 60, 112, 120, 124, 130, 135, 160, 193, 195, 199, 225, 240, 241];

/// Peels the shape until a skeleton is left. Only the cells on its rim are looked at.
pub fn thin(mut shape: Bitmap) -> Bitmap {
    let mut rim: Vec<usize> = shape.cells().filter(|&cell| shape.ring(cell) != u8::MAX).collect();
    let mut listed = shape.with(rim.iter().copied());
    loop {
        let mut peeled = false;
        for pass in [&FIRST[..], &SECOND[..]] {
            let goes = |cell: &mut usize| {
                let ring = shape.ring(*cell);
                pass.contains(&ring) || BOTH.contains(&ring)
            };
            let gone: Vec<usize> = rim.extract_if(.., goes).collect();
            gone.iter().for_each(|&cell| shape[cell] = false);
            let bared = gone.iter().flat_map(|&cell| shape.neighbours(cell));
            rim.extend(bared.filter(|&near| shape[near] && !std::mem::replace(&mut listed[near], true)));
            peeled |= !gone.is_empty();
        }
        if !peeled {
            return shape;
        }
    }
}
