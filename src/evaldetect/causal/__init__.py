"""Does removing the detector remove the swap?"""
