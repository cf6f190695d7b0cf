// Prints the stage that a script reaches, for which the library must find its compile worker.

#include <farcall/runtime/runtime.h>

#include <iostream>

int main() {
  const farcall::Script halve("def halve(x): return (x + x) * 0.25");
  const auto x = farcall::Tensor::of(std::vector<float>(1000, 6));
  halve({x});
  halve.wait_until_compiled(std::chrono::seconds(120));
  const float half = halve({x}).as_tensor().to_vector<float>().back();
  std::cout << half << " at stage " << halve.stats().stage << '\n';
}
