"""A kind of cache that exists only in the tests: `<name>.toy` files beside a file called TOYBOX."""

from cachedoctor.core.entry import Role, single_file
from cachedoctor.core.finding import damaged
from cachedoctor.core.kind import Kind
from cachedoctor.core.root import Claim, Evidence


class Toy(Kind):
    name = "toy"

    def find_root(self, folder, site):
        return Evidence("it holds TOYBOX") if "TOYBOX" in folder.others else None

    def claim(self, root, listing):
        artifacts = [single_file(listing, "TOYBOX", "marker", "it marks the root")]
        for name in listing.files:
            if name.endswith(".toy"):
                kernel = single_file(listing, name, "toy", "it is a .toy file", Role.KERNEL)
                artifacts.append(kernel._replace(name=name[:-4], target="toy", kept_because=None))
        return Claim(artifacts)

    def check_artifact(self, contents, artifact, options):
        if artifact.role is Role.KERNEL and not contents.listing.read(artifact.id, 99).endswith(
            b"."
        ):
            yield damaged("binary-corrupt", contents.listing, artifact.id, "is cut short")


KIND = Toy()
